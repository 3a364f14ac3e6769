"""Numbers on the command line."""

import argparse


def is_positive(text: str) -> bool:
    return text.isdecimal() and int(text) > 0


def positive(text: str) -> int:
    if not is_positive(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)
