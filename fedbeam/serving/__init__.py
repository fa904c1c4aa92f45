"""The devices' HTTP protocol: a server in front of a run, and a device."""
