"""The rules: who is served first, what a queue may start, and who may evict whom. They only answer questions.

The actions search with these rules, and the applier rechecks every decision with the same ones.
"""
