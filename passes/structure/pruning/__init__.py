"""What the passes that remove parts of a model share.

`importance` estimates what each part is worth, and `search` measures that for whole sublayers. `quota` spreads a count
over the layers, `surgery` cuts, and `repair` fits what is left to what there was.
"""
