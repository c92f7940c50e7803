"""Samples as views: plain JSON that the record holds, and that both the page and TensorBoard can draw.

Every view has a `kind`, a `name`, a `title` and a `note`. By kind, it also has:

- sheet: `rows` of {label, cells}, and perhaps a `legend` of {name, colour}. A cell has an `image` (a data URL), a
  `chart` or a `text`. With text may come a `detail`, and `right` as true or false.
- table: `columns`, and `rows` of cells with text.
- confusion: `names`, and `counts` by target and prediction.
- charts: `charts`, each as `render.chart` describes.
- audio: `clips` of {label, sound}, and a `rate`.
"""
