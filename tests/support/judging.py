"""What `show` says of each cause. No output may have the words of two."""

WORDS = {
    "leak": "is a leak",
    "accumulation": "is an accumulation",
    "size": "is the job's size",
    "fragmentation": "is fragmentation",
    "neighbour": "a neighbour has the room",
    "unknown": "cause is unknown",
    "none": "It fitted.",
}


def causes_named_in(text):
    """A job may leak and still fit."""
    causes = [cause for cause, words in WORDS.items() if words in text]
    return causes[:1] if causes in (["leak", "none"], ["unknown", "none"]) else causes
