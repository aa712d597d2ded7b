"""Graph rewrites, in the order of `qcompile.pipeline`. The graph stays runnable after each."""
