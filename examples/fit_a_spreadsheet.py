"""Fits ChainzRule to a spreadsheet, saves the model, and predicts new rows. It writes to the current folder.

The same from a shell:

    tilefuse chainz fit loans.xlsx --target repaid --out loans.model
    tilefuse chainz predict loans.model applicants.csv --keep name
"""

from pathlib import Path

import numpy as np
import pandas as pd

from tilefuse.chainzrule.tables import TableModel

# Made-up loans, with an identifier, a category and some gaps.
random = np.random.default_rng(0)
income, amount = random.uniform(20_000, 90_000, 300).round(), random.uniform(1_000, 40_000, 300).round(2)
home = random.choice(["own", "rent"], 300)
safe = amount / income - 0.15 * (home == "own") + random.normal(0, 0.05, 300) < 0.3
loans = pd.DataFrame({"loan id": random.permutation(300), "income": income, "amount": amount, "home": home})
loans.loc[::25, "income"] = None
loans.assign(repaid=np.where(safe, "yes", "no")).to_excel("loans.xlsx", index=False)

model = TableModel.fit("loans.xlsx", "repaid", ignore=["loan id"])
model.save("loans.model")
score = model.report["held_out"]
print(f"Held out: {score['model']['accuracy']:.0f}% right; guessing, {score['baseline']['accuracy']:.0f}%")

# Another order, another locale, an extra column, and no target.
Path("applicants.csv").write_text("name;home;amount;income\nA;own;5.000,00;80.000\nB;rent;35.000,50;25.000\n")
print(TableModel.load("loans.model").predict("applicants.csv", keep=["name"]))
