"""Review PRED and IPRED: first from another program's tables, then from a model."""

import jax
import pandas as pd

import jaxvpc

jax.config.update("jax_enable_x64", True)

observed = pd.DataFrame({"ID": ["A", "A", "B", "B"], "TIME": [1, 4, 1, 4], "DV": [8.4, 5.1, 3.2, 2.0]})
# These rows are in another order, and one individual error has the wrong sign.
reported = pd.DataFrame(
    [
        ("B", 4, 2.5, 2.1, -0.5, -0.1),
        ("A", 1, 7.0, 8.0, 1.4, 0.4),
        ("B", 1, 4.0, 3.5, -0.8, 0.3),
        ("A", 4, 4.8, 5.0, 0.3, 0.1),
    ],
    columns=["ID", "TIME", "PRED", "IPRED", "RES", "IRES"],
)
review = jaxvpc.compare_predictions(observed, reported)
print(review, review.subjects, sep="\n", end="\n\n")

review = jaxvpc.compare_predictions(jaxvpc.datasets.phenobarbital_model(), jaxvpc.datasets.phenobarbital())
print(review)
review.plot(unit="mg/L").savefig("pred_ipred.png", dpi=150)
review.plot_subjects(unit="mg/L").savefig("subjects.png", dpi=150)
