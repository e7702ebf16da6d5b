schema: 1
description: The plain PyTorch reference of every op
engine: pytorch
backends: {}
