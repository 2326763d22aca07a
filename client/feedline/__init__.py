from feedline._errors import FeedlineError as FeedlineError
