# Writes OUTPUT, a C++ file that holds for NVRTC the text of HEADERS (paths under ROOT) and of every
# project header that they include.
cmake_minimum_required(VERSION 3.22)

set(pending ${HEADERS})
while(pending)
  list(POP_FRONT pending header)
  file(READ "${ROOT}/${header}" text)
  string(REGEX REPLACE "^(include|src)/" "" name "${header}")
  string(APPEND names "    \"${name}\",\n")
  string(APPEND texts "R\"plait_embed(${text})plait_embed\",\n")

  string(REGEX MATCHALL "#include \"[^\"]+\"" lines "${text}")
  foreach(line IN LISTS lines)
    string(REGEX REPLACE "#include \"(.+)\"" "src/\\1" included "${line}")
    string(REGEX REPLACE "^src/plait/" "include/plait/" included "${included}")
    if(NOT included IN_LIST HEADERS)
      list(APPEND HEADERS "${included}")
      list(APPEND pending "${included}")
    endif()
  endforeach()
endwhile()

string(SHA256 sha256 "${names}${texts}")
file(WRITE "${OUTPUT}" "#include \"runtime/embedded.h\"
namespace plait::embedded {
static const char* const name_array[] = {\n${names}};
static const char* const text_array[] = {\n${texts}};
const std::span<const char* const> names = name_array;
const std::span<const char* const> texts = text_array;
const char* const sha256 = \"${sha256}\";
}
")
