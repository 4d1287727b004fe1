#include "tests/runtime/cuda/standin/work.h"
