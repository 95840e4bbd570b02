// This program seals a dataset, builds its fingerprint and audits two models, from the protos alone.
// With protoc, and Go's bin directory on PATH, run:
//
//	go install google.golang.org/protobuf/cmd/protoc-gen-go@latest
//	go install google.golang.org/grpc/cmd/protoc-gen-go-grpc@latest
//	go generate audit.go && go mod tidy
//	MEFA_SERVER=127.0.0.1:50051 MEFA_TOKEN=... go run .
//
// Set MEFA_CA to the CA's certificate if the server uses TLS. Plaintext works only on loopback.
package main

//go:generate sh -c "protoc -I ../../protos --go_out=module=mefa:. --go-grpc_out=module=mefa:. ../../protos/mefa/v1/*.proto"

import (
	"bytes"
	"context"
	cryptorand "crypto/rand"
	"encoding/csv"
	"encoding/hex"
	"fmt"
	"io"
	"log"
	"math"
	"math/rand"
	"os"
	"strconv"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/local"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	mefav1 "mefa/v1"
)

const (
	chunkBytes = 1 << 20
	batchSize  = 100
	rowCount   = 2000
)

// A predictor returns the class of one row of features.
type predictor func(features []float64) string

type client struct {
	fingerprints mefav1.FingerprintServiceClient
	audits       mefav1.AuthenticationServiceClient
	jobs         mefav1.JobServiceClient
}

func openConnection(address, caPath string) (*grpc.ClientConn, error) {
	if address == "" {
		address = "127.0.0.1:50051"
	}
	transport := local.NewCredentials()
	if caPath != "" {
		var err error
		if transport, err = credentials.NewClientTLSFromFile(caPath, ""); err != nil {
			return nil, err
		}
	}
	// grpc.Dial exists in every 1.x release. From 1.63, grpc.NewClient takes the same arguments.
	return grpc.Dial(address, grpc.WithTransportCredentials(transport))
}

func createRequestID() string {
	id := make([]byte, 16)
	if _, err := cryptorand.Read(id); err != nil {
		panic(err)
	}
	return hex.EncodeToString(id)
}

// sealDataset uploads a CSV file, and returns the dataset's id.
func (c client) sealDataset(ctx context.Context, file []byte, labelName string) (string, error) {
	stream, err := c.fingerprints.SealDataset(ctx)
	if err != nil {
		return "", err
	}
	header := &mefav1.SealHeader{
		RequestId: createRequestID(),
		Source: &mefav1.Source{
			Format: mefav1.FileFormat_FILE_FORMAT_DELIMITED,
			Label:  &mefav1.Source_LabelName{LabelName: labelName},
		},
		Size: uint64(len(file)),
		// Each run generates new rows. Real data that may have been corrected needs a Key instead.
		NewRecords: true,
	}
	err = stream.Send(&mefav1.SealDatasetRequest{Part: &mefav1.SealDatasetRequest_Header{Header: header}})
	for buffer := bytes.NewBuffer(file); err == nil && buffer.Len() > 0; {
		chunk := &mefav1.SealDatasetRequest_Chunk{Chunk: buffer.Next(chunkBytes)}
		err = stream.Send(&mefav1.SealDatasetRequest{Part: chunk})
	}
	if err != nil && err != io.EOF { // After io.EOF, CloseAndRecv returns the server's error.
		return "", err
	}
	response, err := stream.CloseAndRecv()
	return response.GetDataset().GetId(), err
}

// downloadRelease returns the dataset without its controls, as a CSV file.
func (c client) downloadRelease(ctx context.Context, datasetID string) ([]byte, error) {
	stream, err := c.fingerprints.DownloadRelease(ctx, &mefav1.DownloadReleaseRequest{
		DatasetId: datasetID, Format: mefav1.FileFormat_FILE_FORMAT_DELIMITED,
	})
	if err != nil {
		return nil, err
	}
	var file []byte
	for {
		response, err := stream.Recv()
		if err == io.EOF {
			return file, nil
		} else if err != nil {
			return nil, err
		}
		file = append(file, response.Chunk...)
	}
}

// buildFingerprint starts a job, waits for it, and returns the fingerprint's id.
func (c client) buildFingerprint(ctx context.Context, datasetID string) (string, error) {
	started, err := c.fingerprints.GenerateFingerprint(ctx, &mefav1.GenerateFingerprintRequest{
		RequestId: createRequestID(), DatasetId: datasetID,
		// These reference families train quickly. Omit the field to train all of them.
		Families: []string{"forest", "tree", "lr_l2"},
	})
	if err != nil {
		return "", err
	}
	job := started.Job
	stream, err := c.jobs.WatchJob(ctx, &mefav1.WatchJobRequest{Id: job.Id})
	if err != nil {
		return "", err
	}
	for {
		response, err := stream.Recv()
		if err == io.EOF {
			break
		} else if err != nil {
			return "", err
		}
		job = response.Job
		log.Printf("%s %d/%d", job.Stage, job.Done, job.Total)
	}
	if job.State != mefav1.JobState_JOB_STATE_SUCCEEDED {
		return "", fmt.Errorf("job ended in %s: %s", job.State, job.GetFailure().GetMessage())
	}
	return job.ResourceId, nil
}

// runAudit answers the server's queries with predict until none is left, and prints the verdict.
func (c client) runAudit(ctx context.Context, fingerprintID, suspect string, predict predictor) error {
	created, err := c.audits.CreateAudit(ctx, &mefav1.CreateAuditRequest{
		RequestId: createRequestID(), FingerprintId: fingerprintID, Suspect: suspect, Alpha: proto.Float64(1e-6),
	})
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := c.audits.Authenticate(ctx)
	if err != nil {
		return err
	}
	request := &mefav1.AuthenticateRequest{AuditId: created.Audit.Id, NextQueries: batchSize}
	for {
		if err := stream.Send(request); err != nil && err != io.EOF {
			return err
		}
		response, err := stream.Recv()
		if err != nil {
			return err
		}
		if audit := response.Audit; audit.Unanswered == 0 {
			fmt.Printf("%s: %s after %d queries\n", suspect, audit.Result.GetVerdict(), audit.Result.GetQueries())
			break
		}
		predictions := []*mefav1.Predictions{answerQueries(response.Queries, predict)}
		request = &mefav1.AuthenticateRequest{Predictions: predictions, NextQueries: batchSize}
	}
	if err := stream.CloseSend(); err != nil {
		return err
	}
	if _, err := stream.Recv(); err != io.EOF {
		return err
	}
	return nil
}

func answerQueries(queries *mefav1.Queries, predict predictor) *mefav1.Predictions {
	labels := &mefav1.Labels{}
	for rowIndex := range queries.GetIds() {
		var features []float64
		for _, column := range queries.Columns {
			features = append(features, column.Numbers[rowIndex])
		}
		labels.Classes = append(labels.Classes, predict(features))
	}
	return &mefav1.Predictions{QueryIds: queries.GetIds(), Form: &mefav1.Predictions_Labels{Labels: labels}}
}

// generateCSV returns synthetic records with four features and a label.
func generateCSV(random *rand.Rand) []byte {
	file := bytes.NewBufferString("a,b,c,d,label\n")
	for rowIndex := 0; rowIndex < rowCount; rowIndex++ {
		a, b, c, d := random.Float64()-0.5, random.Float64()-0.5, random.Float64()-0.5, random.Float64()-0.5
		label := "no"
		if random.Float64() < 1/(1+math.Exp(-10*a)) {
			label = "yes"
		}
		fmt.Fprintf(file, "%f,%f,%f,%f,%s\n", a, b, c, d, label)
	}
	return file.Bytes()
}

// trainNearestNeighbour returns a stand-in for the suspect. The last column of file is the label.
func trainNearestNeighbour(file []byte) (predictor, error) {
	records, err := csv.NewReader(bytes.NewReader(file)).ReadAll()
	if err != nil {
		return nil, err
	}
	var rows [][]float64
	var labels []string
	for _, record := range records[1:] {
		row := make([]float64, len(record)-1)
		for index := range row {
			if row[index], err = strconv.ParseFloat(record[index], 64); err != nil {
				return nil, err
			}
		}
		rows, labels = append(rows, row), append(labels, record[len(row)])
	}
	return func(features []float64) string {
		minDistance, nearestLabel := math.Inf(1), ""
		for rowIndex, row := range rows {
			distance := 0.0
			for index, value := range row {
				distance = math.Hypot(distance, value-features[index])
			}
			if distance < minDistance {
				minDistance, nearestLabel = distance, labels[rowIndex]
			}
		}
		return nearestLabel
	}, nil
}

func exitOnError(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	connection, err := openConnection(os.Getenv("MEFA_SERVER"), os.Getenv("MEFA_CA"))
	exitOnError(err)
	defer connection.Close()
	c := client{
		fingerprints: mefav1.NewFingerprintServiceClient(connection),
		audits:       mefav1.NewAuthenticationServiceClient(connection),
		jobs:         mefav1.NewJobServiceClient(connection),
	}
	ctx := metadata.AppendToOutgoingContext(context.Background(), "authorization", "Bearer "+os.Getenv("MEFA_TOKEN"))
	random := rand.New(rand.NewSource(time.Now().UnixNano()))

	datasetID, err := c.sealDataset(ctx, generateCSV(random), "label")
	exitOnError(err)
	fingerprintID, err := c.buildFingerprint(ctx, datasetID)
	exitOnError(err)
	release, err := c.downloadRelease(ctx, datasetID)
	exitOnError(err)

	guilty, err := trainNearestNeighbour(release)
	exitOnError(err)
	exitOnError(c.runAudit(ctx, fingerprintID, "guilty", guilty))
	innocent, err := trainNearestNeighbour(generateCSV(random))
	exitOnError(err)
	exitOnError(c.runAudit(ctx, fingerprintID, "innocent", innocent))
}
