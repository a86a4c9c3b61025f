"""Classifying the rows of a user's table, or predicting a number for each, with a head.

1. `Table` (reading.py) reads the files once, and keeps each row's target and a hash of its texts.
   `Cells` (cells.py) knows their spellings.
2. A subclass of `Targets` (targets.py) checks the labels. It has all that differs among the three tasks.
3. `cached_tokens` (tokens.py) reads the files again, into the corpus cache.
4. `held_out` (holding_out.py) divides the rows.
"""
