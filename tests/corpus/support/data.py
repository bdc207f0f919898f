"""Small sets of numbers and pictures, which are made up or ship with scikit-learn."""

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def digits():
    """Pictures of 8 by 8 pixels as rows: 1,536 to train on and the rest to test on, then the labels of each part."""
    pixels, labels = load_digits(return_X_y=True)
    return train_test_split((pixels / 16).astype("float32"), labels, train_size=1536, random_state=0)


def customers(count):
    """A table in which spending follows from age and plan, and leaving from spending and age."""
    random = np.random.default_rng(0)
    age = random.uniform(18, 80, count)
    plan = random.choice(["free", "basic", "premium"], count, p=[0.5, 0.3, 0.2])
    spending = 20 * (plan == "basic") + 60 * (plan == "premium") + age / 4 + random.normal(0, 3, count)
    leaves = spending + random.normal(0, 2, count) < 0.6 * age
    return pd.DataFrame({"age": age, "plan": plan, "spending": spending, "leaves": np.where(leaves, "yes", "no")})
