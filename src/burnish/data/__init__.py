"""Task data: reading datasets, splitting off held-out tasks, and choosing each step's batch.

readers/, in_memory, generated   files, Python objects and built-in sets become rows
table                            the rows, stored compressed
columns, prompts, row_formats    a row becomes a prompt, with its answer or responses
image_columns, image_folders     a row's images are found, and put into its prompt
choice_answers                   a multiple-choice answer becomes the letter that the prompt shows
sources, splits, duplicates      a dataset becomes tasks, with the held-out prompts kept apart
lengths, task_sampler            the token limit, and the tasks of each step
"""
