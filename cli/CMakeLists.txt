# Filled in with the command line's sources.
