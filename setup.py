from setuptools import Extension, setup

# Optional: without a compiler the package installs all the same and does this work in Python.
native = Extension(
    "keras_bigdata.storage._native",
    ["keras_bigdata/storage/_native.c"],
    optional=True,
)

setup(ext_modules=[native])
