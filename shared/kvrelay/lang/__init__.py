"""The frontend language. `kvrelay` itself exports its names.

A program appends expressions to a `State`. Each state's `Executor` runs them in order, on one event
loop that all states share, against a back end. Reading a value waits for its expression.
"""
