// Follows definitions of word_t, ONE, MAGNITUDE and CHECKED. A thread has one byte of bits.
struct alignas(sizeof(word_t) < 2 ? 8 : 16) Eight { word_t word[8]; };

#define FIRST_WORD (((long long)blockIdx.x * THREADS + threadIdx.x) * 8)

extern "C" __global__ void pack(
    const word_t* words, unsigned char* bits, unsigned char* invalid, long long count
) {
    const long long first = FIRST_WORD;
    if (first >= count) return;
    Eight eight;
    if (first + 8 <= count) eight = *(const Eight*)(words + first);
    else for (int j = 0; j < 8; ++j) eight.word[j] = first + j < count ? words[first + j] : 0;
    int byte = 0;
    bool is_wrong = false;
    for (int j = 0; j < 8; ++j) {
        const bool fired = eight.word[j] & MAGNITUDE;
        byte |= fired << j;
        is_wrong |= fired && eight.word[j] != ONE;
    }
    bits[first / 8] = byte;
    if (CHECKED && is_wrong) *invalid = 1;
}

extern "C" __global__ void unpack(const unsigned char* bits, word_t* words, long long count) {
    const long long first = FIRST_WORD;
    if (first >= count) return;
    const int byte = bits[first / 8];
    Eight eight;
    for (int j = 0; j < 8; ++j) eight.word[j] = byte >> j & 1 ? ONE : 0;
    if (first + 8 <= count) *(Eight*)(words + first) = eight;
    else for (int j = 0; j < 8; ++j) if (first + j < count) words[first + j] = eight.word[j];
}
