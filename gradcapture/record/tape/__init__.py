"""The record of one step: the dispatch mode, and what turns live ops and tensors into records."""
