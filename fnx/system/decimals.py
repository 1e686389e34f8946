"""Logarithms and powers for constants, rounded correctly. libm's and NumPy's vary by machine."""

import decimal

_CONTEXT = decimal.Context(prec=40, traps=[])


def log(x: float) -> float:
  return float(_CONTEXT.ln(_CONTEXT.create_decimal_from_float(float(x))))


def power(base: float, exponent: float) -> float:
  exact = (_CONTEXT.create_decimal_from_float(float(x)) for x in (base, exponent))
  return float(_CONTEXT.power(*exact))
