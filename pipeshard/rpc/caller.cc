#include "pipeshard/rpc/caller.h"
