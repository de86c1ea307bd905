"""Read a NONMEM run: its control stream, data and results.

``read.py`` is the way in, and takes these steps in turn.

1. ``stream.py`` splits the control stream into records, and ``results.py`` finds the files that the run wrote.
2. ``parameters.py`` names THETA, OMEGA and SIGMA, and gives them their final values.
3. ``dataset.py`` reads the data as NM-TRAN does.
4. ``translation.py`` runs the abbreviated code on symbols (``code.py``), so that every variable ends as a node of a
   ``graph.py``. The same formulas are evaluated in NumPy on the data set (``rows.py``), to refuse whatever would not
   be reproduced, and in JAX as the model (``formulas.py``).
5. ``agreement.py`` compares the model's predictions with the run's own tables.
6. ``blq.py`` puts back the samples that the run left out for being below the limit of quantification.
"""
