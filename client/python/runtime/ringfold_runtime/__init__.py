"""The compiled parts of Ringfold. Use them through the package `ringfold`."""
