defaults:
  - model: small
  - _self_
data:
  batch_size: 4
