"""Array helpers, the compiler, devices and the file system. Nothing here knows about models."""
