"""The formats that uploads and clients' data come in."""
