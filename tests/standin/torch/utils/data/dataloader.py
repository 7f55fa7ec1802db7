"""A loader without workers. The file and its functions have torch's names, which stacks show."""


class DataLoader:
    def __init__(self, dataset, batch_size=None):
        self.dataset = dataset

    def __iter__(self):
        return _SingleProcessDataLoaderIter(self.dataset)


class _SingleProcessDataLoaderIter:
    def __init__(self, dataset):
        self._dataset, self._indices = dataset, iter(range(len(dataset)))

    def __iter__(self):
        return self

    def __next__(self):
        return self._next_data()

    def _next_data(self):
        return self._dataset[next(self._indices)]
