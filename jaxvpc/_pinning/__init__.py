"""Fix what a user's code means at one moment, and tell when two moments mean the same.

JAX files a compiled program under the identity of its function, and reads the function's globals whenever it
happens to trace it. ``Pinned`` stands in for the function: it runs a private copy, and is equal to any other
whose code and values were the same.
"""
