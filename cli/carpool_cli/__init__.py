"""The `carpool` command line: parses arguments, calls the library and prints results."""
