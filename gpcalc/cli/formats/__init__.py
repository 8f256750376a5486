"""One module for each file format that ASE alone would misread."""
