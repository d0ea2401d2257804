"""The Thunder front end. No other part of the package imports Thunder."""
