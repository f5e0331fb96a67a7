"""`make gpu-check`: the promises that depend on the device, checked through the public API."""
