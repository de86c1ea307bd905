"""Fix what a user's code means at one moment, and tell when two moments mean the same.

JAX files a compiled program under the identity of its function, and reads the function's globals whenever it
happens to trace it. ``Pinned`` stands in for the function: it runs a private copy, and is equal to any other
whose code and values were the same.

From the top down:

- ``pinned``: ``Pinned``, and the pinning of the functions and classes in a pytree.
- ``snapshot``: a value as it was, with copies of the user's classes that it reaches.
- ``recorder`` and ``recording``: the pickle that holds it, written by one and read back by the other.
- ``reads`` and ``parts``: which globals a function's bytecode reads, and which parts of them.
- ``ownership``: whose code is the user's. A library's is referred to, and never copied.
"""
