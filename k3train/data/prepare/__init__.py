"""From a corpus as a team holds it to a dataset: find the files, read records, tokenize, write parts."""
