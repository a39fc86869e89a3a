"""The shipped configs, installed as `jaxdiff.configs`."""

# Listed, since a file that a user adds to a checkout's folder is their own.
NAMES = (
    "ablation",
    "custom",
    "custom_bart",
    "custom_gpt2",
    "drafter",
    "edit",
    "infill",
    "lm1b",
    "msnews",
    "msqg",
    "owt",
    "quickstart",
    "squad",
    "star_easy",
    "star_hard",
    "star_medium",
    "xsum",
)
