cases:
  - notebook: mine.ipynb
