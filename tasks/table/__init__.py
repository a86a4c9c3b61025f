"""Classifying the rows of a user's table, or predicting a number for each, with a head."""
