// Package rolltap connects to rolltap's services. Their stubs are in rolltap/rolltapv1.
package rolltap

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
)

var validToken = regexp.MustCompile(`^[!-~]+$`)

// Access says how to reach a service. The zero value is a plain connection with no token.
type Access struct {
	// Token is sent with every call.
	Token string
	// TLS turns TLS on, as does any field below.
	TLS bool
	// CAFile has the PEM certificates to trust, in place of the system's.
	CAFile string
	// CertFile and KeyFile are the caller's identity, for mutual TLS.
	CertFile, KeyFile string
	// ServerName is the name to expect in the server's certificate, if not the address's host.
	ServerName string
}

// AccessFromEnv reads ROLLTAP_TOKEN and ROLLTAP_TLS_*.
func AccessFromEnv() Access {
	return Access{
		Token:      os.Getenv("ROLLTAP_TOKEN"),
		CAFile:     os.Getenv("ROLLTAP_TLS_CA"),
		CertFile:   os.Getenv("ROLLTAP_TLS_CERT"),
		KeyFile:    os.Getenv("ROLLTAP_TLS_KEY"),
		ServerName: os.Getenv("ROLLTAP_TLS_SERVER_NAME"),
	}
}

// Dial returns a connection to the router or telemetry service at HOST:PORT. It does not wait for an answer.
func Dial(address string, access Access, options ...grpc.DialOption) (*grpc.ClientConn, error) {
	security, err := access.security()
	if err != nil {
		return nil, err
	}
	// The pings notice a service that vanished within 20 seconds.
	pings := keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 9 * time.Second}
	all := []grpc.DialOption{security, grpc.WithKeepaliveParams(pings)}
	if access.Token != "" {
		token := strings.TrimSpace(access.Token) // A secret's file often ends in a line break.
		if !validToken.MatchString(token) {
			return nil, errors.New("a token must be printable ASCII, without spaces")
		}
		all = append(all, grpc.WithPerRPCCredentials(bearer(token)))
	}
	// grpc.NewClient and credentials/insecure are newer than the oldest gRPC that go.mod allows.
	return grpc.Dial(address, append(all, options...)...)
}

func (a Access) security() (grpc.DialOption, error) {
	if (a.CertFile == "") != (a.KeyFile == "") {
		return nil, errors.New("a TLS certificate and its key must be set together")
	}
	if !a.TLS && a.CAFile == "" && a.CertFile == "" && a.ServerName == "" {
		return grpc.WithInsecure(), nil
	}
	config := &tls.Config{ServerName: a.ServerName, MinVersion: tls.VersionTLS12}
	if a.CAFile != "" {
		pem, err := os.ReadFile(a.CAFile)
		if err != nil {
			return nil, fmt.Errorf("reading the CA file: %w", err)
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("%s has no PEM certificate", a.CAFile)
		}
	}
	if a.CertFile != "" {
		identity, err := tls.LoadX509KeyPair(a.CertFile, a.KeyFile)
		if err != nil {
			return nil, fmt.Errorf("reading the TLS certificate and key: %w", err)
		}
		config.Certificates = []tls.Certificate{identity}
	}
	return grpc.WithTransportCredentials(credentials.NewTLS(config)), nil
}

type bearer string

func (b bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{"authorization": "Bearer " + string(b)}, nil
}

// Services take tokens without TLS too, as on loopback or inside a service mesh.
func (bearer) RequireTransportSecurity() bool { return false }
