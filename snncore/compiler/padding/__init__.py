"""Finds the part of a graph whose results stay the same if its sequences are padded at the end."""
