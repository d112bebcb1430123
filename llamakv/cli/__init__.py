"""The command line, which only parses flags and prints. The work is done in the packages below it."""
