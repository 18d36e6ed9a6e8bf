"""The intermediate representation: types, expressions, stages and loop statements."""
