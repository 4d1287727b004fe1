// The instruction sets that Highway compiles each kernel for: on x86, AVX-512, AVX2 and a portable
// baseline. Every further one costs build time, and the kernels need vectors of a fixed size.
// Include this before any header of Highway.
#pragma once

#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))

#include "hwy/targets.h"

// The best version of an exported function for this CPU. Unlike what HWY_DYNAMIC_DISPATCH gives
// before its first call, the pointer leads straight to that version, so it is fit to be stored.
#define PIPESHARD_BEST_VERSION(function) \
  (::hwy::GetChosenTarget().Update(::hwy::SupportedTargets()), &*HWY_DYNAMIC_DISPATCH(function))
