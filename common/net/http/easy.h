/* Creates the libcurl handle that every HTTP transfer starts from, so that transfers on the loop and on threads share
 * the same safe defaults. */
#pragma once

#include <curl/curl.h>

void http_easy_prepare(void); /* On the loop thread, before libcurl's first use. */
void http_easy_configure(CURL *easy, const char *url);
