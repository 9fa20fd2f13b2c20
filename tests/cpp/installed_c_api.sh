#!/usr/bin/env bash
# Usage: installed_c_api.sh PREFIX EXAMPLE. Checks that the shared library exports what its header
# declares and nothing else, and that pkg-config's flags build the example as strict C99.
set -euo pipefail
export PKG_CONFIG_PATH=$1/lib/pkgconfig LD_LIBRARY_PATH=$1/lib
read -ra flags <<<"$(pkg-config --cflags --libs plait_c)"

diff <(nm --dynamic --defined-only --format=just-symbols "$1/lib/libplait_c.so" | sort) \
  <(cc -E -P "${flags[0]}" "$1/include/plait/c_api.h" | grep -oP '\bplait_\w+(?=\()' | sort)
c++ -std=c++17 -Wall -Werror -fsyntax-only "${flags[0]}" -include plait/c_api.h -x c++ /dev/null
cc -std=c99 -pedantic -Wall -Wextra -Werror "$2" "${flags[@]}" -lm -o fused_layer
diff <(./fused_layer | head -3) <(printf 'y = %s\n' 0.032 0.362 0.881)
