def length(response):
    return len(response)
