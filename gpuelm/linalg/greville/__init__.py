"""Least squares that gain and lose columns, by Greville's method in factored form."""
