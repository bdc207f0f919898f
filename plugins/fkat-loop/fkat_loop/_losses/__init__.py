"""Works out the losses that the user would print, from what is given to `backward` and what loss functions return.

`scalings` reads from a loss's graph what it was multiplied or divided by. With that, `adding_up` makes one number of a
step's backward passes. `training` decides which passes belong together, and `names` what their curve is called.
`validation` needs none of these.
"""
