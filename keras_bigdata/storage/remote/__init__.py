"""Files in object stores and on web servers, reached through fsspec."""
