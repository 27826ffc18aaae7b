"""The jobs, done with other tools. One module for each library."""
