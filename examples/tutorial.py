"""From a data frame to a model on the Hub: python examples/tutorial.py articles.csv USER/NAME"""

import sys

import pandas as pd

import jaxdiff

path, repository = sys.argv[1:]
frame = pd.read_csv(path).rename(columns={"text": "source", "title": "target"})
held_out = frame.sample(frac=0.05, random_state=0)

# Running this again resumes. On an accelerator, leave out ":small".
model = jaxdiff.fit("configs/custom.py:small", train=frame.drop(held_out.index), eval=held_out)
print("ROUGE-L:", model.results["rougeL"])

text = held_out.source.iloc[0]
print(model.generate(text))
print(model.generate(text, num_return_sequences=3, temperature=0.7))
print(model.generate(text, prefix="The", max_length=12))
for update in model.stream(text):
    print(update.settled)

model.export("titles", push_to_hub=repository)  # after `hf auth login`
print(jaxdiff.load(repository).generate(text))
