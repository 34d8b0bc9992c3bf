"""One module a command: parse, call the library, print. torch is imported only once the command line is accepted."""
