from .plans import compile_next as compile_next
from .plans import compile_plan as compile_plan
from .query import compile_query as compile_query
