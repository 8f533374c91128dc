"""One importer for each framework. Each runs in the caller's process, and gives the `input` stage."""
