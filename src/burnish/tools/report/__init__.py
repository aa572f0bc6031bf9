"""`burnish report`: one offline page that shows what some runs are doing."""
