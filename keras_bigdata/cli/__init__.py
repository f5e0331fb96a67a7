"""The keras-bigdata command: inspect, check and repack."""
